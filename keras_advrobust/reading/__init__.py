"""What both tasks' readers share: images, text, tables and archives, and their limits."""
