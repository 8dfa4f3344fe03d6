"""Learning from known defects and false rejects after the fit."""
