"""From users' images and captions to the batch of a step: sources, shards, order, augmentation."""
