"""What is asked, as plain immutable data: windows, layouts, types and expressions."""
