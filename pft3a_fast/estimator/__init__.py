"""The implementation of `PFT3AClassifier`: one predictor for each kind of model, behind `protocol.Predictor`."""
