inline_scenarios: {}
