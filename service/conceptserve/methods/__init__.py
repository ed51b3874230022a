"""The numerical methods: functions of arrays, with no I/O."""
