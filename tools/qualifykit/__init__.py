"""What tools/qualify is made of. See docs/devices.md."""
