"""`gradgauge hunt`: generated programs, put to the probes and the judge."""
