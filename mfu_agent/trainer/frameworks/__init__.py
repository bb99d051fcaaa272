"""What each training framework can tell about the job."""
