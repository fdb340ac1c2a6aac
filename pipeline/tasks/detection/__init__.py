"""The detection tasks: fine-tuning an R-CNN on COCO, LVIS, VOC or the user's own data.

This is the only package that imports detectron2, and it does so only when called.
"""
