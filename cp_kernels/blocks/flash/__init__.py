"""Flash attention, from the flash-attn packages or from torch."""
