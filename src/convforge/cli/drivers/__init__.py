"""Run a command line of MIOpenDriver or Composable Kernel, and print what that program would."""
