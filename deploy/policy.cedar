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

// A step that has read private data and untrusted content, and can send data out, can be made to leak.
// This asks before the call that completes the three, and before each later call that sends data.
@id("third-mark")
@ask("This step would combine private data, untrusted content and a way to send data out")
forbid (principal, action == Action::"call_tool", resource)
when {
  (context.marks.contains("private_data") || context.step_marks.contains("private_data")) &&
  (context.marks.contains("untrusted_content") || context.step_marks.contains("untrusted_content")) &&
  (context.marks.contains("sends_data") || context.step_marks.contains("sends_data"))
}
unless { context.step_marks.containsAll(context.marks) && !context.marks.contains("sends_data") };

@id("other-users")
@reason("Commands as another user need the scope `any-user`")
forbid (principal, action == Action::"exec", resource)
when { context.arguments.user != "sandbox" }
unless { principal.scopes.contains("any-user") };
