"""Reports the steps of training frameworks, so that their users need write no loop code."""
