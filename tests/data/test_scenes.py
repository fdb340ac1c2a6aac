def test_no_set_trains_on_anothers_validation_scenes(scenes):
    def images(count, split):
        return {file.read_bytes() for file in (scenes("coco", count) / f"{split}2017").iterdir()}

    assert len(images(8, "val")) == 4
    assert not images(8, "val") & images(64, "train")
