"""What every other room uses: errors, units, limits, typed fields and the arithmetic of formulas."""
