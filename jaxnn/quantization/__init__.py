"""Making, tuning and measuring int8 nets. Each format has a back end in a folder of its own."""
