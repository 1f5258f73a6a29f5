_target_: users_own.SymbolicTrace
