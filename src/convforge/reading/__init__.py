"""From text to cases: CSV lists, command lines of MIOpen and Composable Kernel, and logs. None needs PyTorch."""
