"""What tests share: real processes to run, and a stand-in for the hardware."""
