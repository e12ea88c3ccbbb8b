"""LoRA fine-tuning of a pretrained language model, in the style of FlowerTune."""
