_target_: users_own.SymbolicTrace
factor: 2.0
