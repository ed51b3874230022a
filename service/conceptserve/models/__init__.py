"""Loading a classifier, inferring its preprocessing and splitting it at the explained layer."""
