"""What every GPU family shares: addressing, number formats, fusion hooks, tiles and the auxiliary passes."""
