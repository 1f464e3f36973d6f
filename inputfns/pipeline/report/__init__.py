"""What an input tells about itself: its description and its statistics."""
