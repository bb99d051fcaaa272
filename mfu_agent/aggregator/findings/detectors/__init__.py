"""One file for each cause of trouble. The table in `findings.kinds` names each detector."""
