; From the sizes of a call to its plan: the steps that it needs, with the formulas' values added to their arguments.

declare i128 @llvm.smin.i128(i128, i128)
declare i128 @llvm.smax.i128(i128, i128)

; The last plan serves as long as the sizes stay the same.
define internal i32 @plan(ptr %handle) nounwind {
entry:
  %sizes = getelementptr %Sized, ptr %handle, i64 0, i32 3
  %planned = getelementptr %Sized, ptr %handle, i64 0, i32 4
  %count.at = getelementptr %Sized, ptr %handle, i64 0, i32 8
  %count = load i64, ptr %count.at
  %has.plan = icmp sge i64 %count, 0
  %order = call i32 @memcmp(ptr %sizes, ptr %planned, i64 $SIZES_BYTES)
  %same = icmp eq i32 %order, 0
  %serves = and i1 %has.plan, %same
  br i1 %serves, label %done, label %evaluate
evaluate:
  call void @drop_plan(ptr %handle)
  %sizing.at = getelementptr %Sized, ptr %handle, i64 0, i32 1
  %sizing = load %Sizing, ptr %sizing.at
  %formulas = extractvalue %Sizing %sizing, 0
  %formula.count = extractvalue %Sizing %sizing, 1
  %evaluated = call i32 @each(ptr %handle, i64 0, i64 %formula.count, ptr @evaluate, ptr %formulas)
  switch i32 %evaluated, label %done [i32 0, label %require]
require:
  %requirements = extractvalue %Sizing %sizing, 2
  %requirement.count = extractvalue %Sizing %sizing, 3
  %met = call i32 @each(ptr %handle, i64 0, i64 %requirement.count, ptr @require, ptr %requirements)
  switch i32 %met, label %done [i32 0, label %state]
state:
  %fitting = call i32 @each(ptr %handle, i64 0, i64 $SLOTS, ptr @shape_next_value, ptr null)
  switch i32 %fitting, label %done [i32 0, label %memory]
memory:
  %arena.formula = extractvalue %Sizing %sizing, 7
  %scratch.formula = extractvalue %Sizing %sizing, 8
  %thread.formula = extractvalue %Sizing %sizing, 9
  %arena = call i64 @value(ptr %handle, i64 %arena.formula)
  %scratch = call i64 @value(ptr %handle, i64 %scratch.formula)
  %thread.scratch = call i64 @value(ptr %handle, i64 %thread.formula)
  %has.memory = call i1 @fit_memory(ptr %handle, i64 %arena, i64 %scratch, i64 %thread.scratch)
  br i1 %has.memory, label %fill, label %no.memory
no.memory:
  call i32 @refuse_sizes(ptr %handle, ptr @say.no_memory, ptr @say.when, ptr @all.dimensions)
  br label %done
fill:
  call void @fill_plan(ptr %handle, i64 -1)
  call ptr @memcpy(ptr %planned, ptr %sizes, i64 $SIZES_BYTES)
  br label %done
done:
  %status = phi i32 [0, %entry], [%evaluated, %evaluate], [%met, %require], [%fitting, %state],
    [$TW_OUT_OF_MEMORY, %no.memory], [0, %fill]
  ret i32 %status
}

define internal void @drop_plan(ptr %handle) nounwind {
  %count.at = getelementptr %Sized, ptr %handle, i64 0, i32 8
  store i64 -1, ptr %count.at
  ret void
}

define internal i64 @run_plan(ptr %handle) nounwind {
  %plan = getelementptr %Sized, ptr %handle, i64 0, i32 6
  %count.at = getelementptr %Sized, ptr %handle, i64 0, i32 8
  %count = load i64, ptr %count.at
  %failed = call i64 @run_steps(ptr %handle, ptr %plan, i64 %count)
  ret i64 %failed
}

define internal i64 @value(ptr %handle, i64 %formula) nounwind {
  %value.at = getelementptr %Sized, ptr %handle, i64 0, i32 5, i64 %formula
  %value = load i64, ptr %value.at
  ret i64 %value
}

; Works out the formula `n` in 128 bits, where nothing can overflow, and refuses a result that is too large.
define internal i32 @evaluate(ptr %handle, i64 %n, ptr %formulas) nounwind {
entry:
  %formula.at = getelementptr %Formula, ptr %formulas, i64 %n
  %formula = load %Formula, ptr %formula.at
  %op = extractvalue %Formula %formula, 0
  %left = extractvalue %Formula %formula, 1
  %right = extractvalue %Formula %formula, 2
  switch i64 %op, label %operate [i64 $OP_NUMBER, label %number  i64 $OP_DIMENSION, label %dimension]
number:
  %constant = sext i64 %left to i128
  br label %check
dimension:
  %size.at = getelementptr %Sized, ptr %handle, i64 0, i32 3, i64 %left
  %size = load i64, ptr %size.at
  %wide.size = sext i64 %size to i128
  br label %check
operate:
  %a = call i64 @value(ptr %handle, i64 %left)
  %b = call i64 @value(ptr %handle, i64 %right)
  %computed = call i128 @operate(i64 %op, i64 %a, i64 %b)
  br label %check
check:
  %result = phi i128 [%constant, %number], [%wide.size, %dimension], [%computed, %operate]
  %above = icmp sgt i128 %result, $MAX_VALUE
  %below = icmp slt i128 %result, -$MAX_VALUE
  %too.large = or i1 %above, %below
  br i1 %too.large, label %refuse, label %keep
refuse:
  %status = call i32 @refuse_sizes(ptr %handle, ptr @say.too_large, ptr @say.when, ptr @all.dimensions)
  ret i32 %status
keep:
  %value = trunc i128 %result to i64
  %value.at = getelementptr %Sized, ptr %handle, i64 0, i32 5, i64 %n
  store i64 %value, ptr %value.at
  ret i32 0
}

; `OPERATIONS` in runtime/sizing.py. Division rounds down, and gives 0 unless the divisor is positive.
define internal i128 @operate(i64 %op, i64 %a, i64 %b) nounwind {
entry:
  %x = sext i64 %a to i128
  %y = sext i64 %b to i128
  switch i64 %op, label %divisor [
    i64 $OP_ADD, label %add  i64 $OP_MULTIPLY, label %multiply  i64 $OP_MIN, label %min  i64 $OP_MAX, label %max
  ]
add:
  %sum = add i128 %x, %y
  ret i128 %sum
multiply:
  %product = mul i128 %x, %y
  ret i128 %product
min:
  %smaller = call i128 @llvm.smin.i128(i128 %x, i128 %y)
  ret i128 %smaller
max:
  %larger = call i128 @llvm.smax.i128(i128 %x, i128 %y)
  ret i128 %larger
divisor:
  %positive = icmp sgt i64 %b, 0
  br i1 %positive, label %divide, label %zero
zero:
  ret i128 0
divide:
  %truncated = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %borrow = lshr i64 %rest, 63
  %borrowed = mul i64 %borrow, %b
  %quotient = sub i64 %truncated, %borrow
  %remainder = add i64 %rest, %borrowed
  %is.division = icmp eq i64 %op, $OP_DIVIDE
  %result = select i1 %is.division, i64 %quotient, i64 %remainder
  %wide = sext i64 %result to i128
  ret i128 %wide
}

define internal i32 @require(ptr %handle, i64 %n, ptr %requirements) nounwind {
entry:
  %requirement.at = getelementptr %Requirement, ptr %requirements, i64 %n
  %requirement = load %Requirement, ptr %requirement.at
  %formula = extractvalue %Requirement %requirement, 0
  %value = call i64 @value(ptr %handle, i64 %formula)
  %unmet = icmp slt i64 %value, 0
  br i1 %unmet, label %refuse, label %done
refuse:
  %text = extractvalue %Requirement %requirement, 1
  %about = extractvalue %Requirement %requirement, 2
  %status = call i32 @refuse_sizes(ptr %handle, ptr %text, ptr @say.but, ptr %about)
  ret i32 %status
done:
  ret i32 0
}

; With `failed` at -1, the steps that these sizes need. Otherwise those that undo the steps before that one.
define internal void @fill_plan(ptr %handle, i64 %failed) nounwind {
entry:
  %variant = call ptr @variant(ptr %handle)
  %v = load %Variant, ptr %variant
  %table = extractvalue %Variant %v, 6
  %step.count = extractvalue %Variant %v, 7
  %steps.at = getelementptr %Sized, ptr %handle, i64 0, i32 1, i32 4
  %steps = load ptr, ptr %steps.at
  %plan = getelementptr %Sized, ptr %handle, i64 0, i32 6
  %forwards = icmp slt i64 %failed, 0
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %choose], [%n.next, %copy]
  %from = phi ptr [%table, %entry], [%from.next, %choose], [%from.next, %copy]
  %to = phi ptr [%plan, %entry], [%to, %choose], [%to.next, %copy]
  %count = phi i64 [0, %entry], [%count, %choose], [%count.next, %copy]
  %more = icmp slt i64 %n, %step.count
  br i1 %more, label %choose, label %done
choose:  ; A step in a table is pairs of words: its kernel and its number of arguments, and then each of those.
  %arity.at = getelementptr i64, ptr %from, i64 1
  %arity = load i64, ptr %arity.at
  %pairs = add i64 %arity, 1
  %from.next = getelementptr [2 x i64], ptr %from, i64 %pairs
  %n.next = add i64 %n, 1
  %step.at = getelementptr %Step, ptr %steps, i64 %n
  %step = load %Step, ptr %step.at
  %when = extractvalue %Step %step, 0
  %undoes = extractvalue %Step %step, 1
  %test = call i64 @value(ptr %handle, i64 %when)
  %suits = icmp sge i64 %test, 0
  %needed = and i1 %forwards, %suits
  %has.run = icmp slt i64 %undoes, %failed
  %is.undo = icmp sge i64 %undoes, 0
  %chosen = select i1 %is.undo, i1 %has.run, i1 %needed
  br i1 %chosen, label %copy, label %next
copy:
  %added = extractvalue %Step %step, 2
  call void @copy_step(ptr %handle, ptr %from, ptr %to, i64 %arity, ptr %added)
  %which.at = getelementptr %Sized, ptr %handle, i64 0, i32 7, i64 %count
  store i64 %n, ptr %which.at
  %to.next = getelementptr [2 x i64], ptr %to, i64 %pairs
  %count.next = add i64 %count, 1
  br label %next
done:
  %count.at = getelementptr %Sized, ptr %handle, i64 0, i32 8
  store i64 %count, ptr %count.at
  ret void
}

define internal void @copy_step(ptr %handle, ptr %from, ptr %to, i64 %arity, ptr %added) nounwind {
entry:
  %head = load [2 x i64], ptr %from
  store [2 x i64] %head, ptr %to
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %copy]
  %more = icmp slt i64 %n, %arity
  br i1 %more, label %copy, label %done
copy:
  %n.next = add i64 %n, 1
  %source = getelementptr [2 x i64], ptr %from, i64 %n.next
  %argument = load [2 x i64], ptr %source
  %fixed = extractvalue [2 x i64] %argument, 1
  %formula.at = getelementptr i64, ptr %added, i64 %n
  %formula = load i64, ptr %formula.at
  %value = call i64 @value(ptr %handle, i64 %formula)
  %offset = add i64 %fixed, %value
  %filled = insertvalue [2 x i64] %argument, i64 %offset, 1
  %target = getelementptr [2 x i64], ptr %to, i64 %n.next
  store [2 x i64] %filled, ptr %target
  br label %next
done:
  ret void
}
