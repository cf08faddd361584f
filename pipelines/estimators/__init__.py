"""The scikit-learn estimators, and how their arguments become feeds."""
