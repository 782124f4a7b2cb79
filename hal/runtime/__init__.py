"""What a call runs on: the table of variants, and buffers on the device. Nothing here compiles."""
