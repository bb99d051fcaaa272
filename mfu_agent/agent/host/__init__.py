"""What the host shows of the job: its launcher, and the trainer's process."""
