"""The readers that both tasks share: folders, images, videos, text, tables and archives."""
