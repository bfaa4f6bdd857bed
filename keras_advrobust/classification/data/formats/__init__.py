"""Readers for labels (`class_folders`, `csv_index`) and for volumes (`dicom`, `nifti`).

A new kind of index returns `IndexEntry`s, and has an entry in `layouts.INDEX_READERS`. A new kind
of volume is recognized in `inputs` and read in `volumes.read_volume`.
"""
