"""Det-AdvProp: its training step, attack and losses."""
