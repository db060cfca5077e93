// An example policy. docs/policy.md explains it.

permit (principal, action, resource);

@id("large-refunds")
@ask("Refunds over 100 need approval")
forbid (principal, action == Action::"call_tool", resource == Tool::"payments/refund")
when { context.arguments.amount.greaterThan(decimal("100.00")) };

@id("repeated-writes")
@ask("This write repeats an earlier one")
forbid (principal, action == Action::"call_tool", resource)
when { context.is_repeat && context.side_effect == "non_idempotent_write" };

@id("other-users")
@reason("Commands as another user need the scope `any-user`")
forbid (principal, action == Action::"exec", resource)
when { context.arguments.user != "sandbox" }
unless { principal.scopes.contains("any-user") };
