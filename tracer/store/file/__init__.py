"""The recording file. `docs/format.md` describes it."""
