"""The detectors' training method, Det-AdvProp: its step, attack and losses."""
