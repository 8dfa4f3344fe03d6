"""The fitted model, and the predictor that every workflow scores with."""
