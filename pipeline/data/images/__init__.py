"""Decoding images, and preparing them for a model in training and in evaluation."""
