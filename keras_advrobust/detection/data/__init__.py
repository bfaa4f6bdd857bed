"""Detection data: readers for COCO, Pascal VOC and TFRecord, and the training pipeline."""
