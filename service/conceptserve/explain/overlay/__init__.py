"""Drawing a result on its image: regions, labels and the chart."""
