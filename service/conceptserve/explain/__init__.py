"""The Explainer, which every interface calls."""
