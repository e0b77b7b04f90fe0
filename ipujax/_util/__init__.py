"""What every part needs: checks, signals, the machine, and agreement between processes."""
