"""What every part of the scheduler stands on: its files, its release and its errors."""
