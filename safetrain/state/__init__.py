"""What a run's state consists of, and how it is copied, stored and put back."""
