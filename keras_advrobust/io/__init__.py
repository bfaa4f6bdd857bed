"""Reading and writing that both tasks share: folders, images, videos, text and archives."""
