; The host loops that NumPy has no quick form of. native.py compiles them for this processor,
; with WORD and WIDTH replaced for each element size.

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

; memcpy with stores that bypass the cache, which saves reading each destination line first.
; The C library only does that for copies far larger than a staging buffer. Needs 64 bytes or more.
define internal void @row(ptr %to, ptr %from, i64 %bytes) {
start:
  %address = ptrtoint ptr %to to i64
  %negated = sub i64 0, %address
  %head = and i64 %negated, 63
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %head, i1 false)
  br label %test
test:
  %at = phi i64 [%head, %start], [%next, %line]
  %source = getelementptr i8, ptr %from, i64 %at
  %target = getelementptr i8, ptr %to, i64 %at
  %left = sub i64 %bytes, %at
  %whole = icmp uge i64 %left, 64
  br i1 %whole, label %line, label %tail
line:
  %value = load <8 x i64>, ptr %source, align 1
  store <8 x i64> %value, ptr %target, align 64, !nontemporal !0
  %next = add i64 %at, 64
  br label %test
tail:
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %left, i1 false)
  ret void
}

; One or more such rows. They share a fence, which costs as much as a short row.
define void @stream(ptr %to, i64 %to_pitch, ptr %from, i64 %from_pitch, i64 %bytes, i64 %rows) {
start:
  br label %copy
copy:
  %row = phi i64 [0, %start], [%next, %copy]
  %target = phi ptr [%to, %start], [%next_target, %copy]
  %source = phi ptr [%from, %start], [%next_source, %copy]
  call void @row(ptr %target, ptr %source, i64 %bytes)
  %next_target = getelementptr i8, ptr %target, i64 %to_pitch
  %next_source = getelementptr i8, ptr %source, i64 %from_pitch
  %next = add i64 %row, 1
  %more = icmp ult i64 %next, %rows
  br i1 %more, label %copy, label %done
done:
  fence seq_cst
  ret void
}

!0 = !{i32 1}

; Threads take a batch's products in turn. The job's words are the next product, the three arrays,
; the count, a table of byte offsets, Fortran's gemm, a function that gives BLAS's threads, gemm's
; two letters, three extents and three pitches, the address of a one and a zero, and their size.
; A threaded gemm would wait for the very threads that run this, so they leave if one is allowed.
define void @products(ptr %job) {
start:
  %at_a = getelementptr i64, ptr %job, i64 1
  %at_b = getelementptr i64, ptr %job, i64 2
  %at_c = getelementptr i64, ptr %job, i64 3
  %at_count = getelementptr i64, ptr %job, i64 4
  %at_table = getelementptr i64, ptr %job, i64 5
  %at_gemm = getelementptr i64, ptr %job, i64 6
  %at_threads = getelementptr i64, ptr %job, i64 7
  %flips_b = getelementptr i64, ptr %job, i64 8
  %flips_a = getelementptr i64, ptr %job, i64 9
  %n = getelementptr i64, ptr %job, i64 10
  %m = getelementptr i64, ptr %job, i64 11
  %k = getelementptr i64, ptr %job, i64 12
  %pitch_b = getelementptr i64, ptr %job, i64 13
  %pitch_a = getelementptr i64, ptr %job, i64 14
  %pitch_c = getelementptr i64, ptr %job, i64 15
  %at_one = getelementptr i64, ptr %job, i64 16
  %at_size = getelementptr i64, ptr %job, i64 17
  %a = load ptr, ptr %at_a
  %b = load ptr, ptr %at_b
  %c = load ptr, ptr %at_c
  %count = load i64, ptr %at_count
  %table = load ptr, ptr %at_table
  %gemm = load ptr, ptr %at_gemm
  %threads = load ptr, ptr %at_threads
  %one = load ptr, ptr %at_one
  %size = load i64, ptr %at_size
  %zero = getelementptr i8, ptr %one, i64 %size
  br label %check
check:
  %allowed = call i32 %threads()
  %alone = icmp eq i32 %allowed, 1
  br i1 %alone, label %take, label %done
take:
  %i = atomicrmw add ptr %job, i64 1 monotonic
  %more = icmp ult i64 %i, %count
  br i1 %more, label %multiply, label %done
multiply:
  %row = getelementptr [3 x i64], ptr %table, i64 %i
  %row_b = getelementptr i64, ptr %row, i64 1
  %row_c = getelementptr i64, ptr %row, i64 2
  %offset_a = load i64, ptr %row
  %offset_b = load i64, ptr %row_b
  %offset_c = load i64, ptr %row_c
  %x = getelementptr i8, ptr %a, i64 %offset_a
  %y = getelementptr i8, ptr %b, i64 %offset_b
  %z = getelementptr i8, ptr %c, i64 %offset_c
  call void %gemm(ptr %flips_b, ptr %flips_a, ptr %n, ptr %m, ptr %k, ptr %one, ptr %y, ptr %pitch_b, ptr %x, ptr %pitch_a, ptr %zero, ptr %z, ptr %pitch_c)
  br label %check
done:
  ret void
}

; for each of the tiles, and each of the elements of a tile:
;     to[origin.write + element.write] = from[origin.read + element.read]
; Both lists hold (read, write) pairs of offsets, and neither is empty.
define void @permuteWIDTH(ptr %to, ptr %from, ptr %origins, i64 %tiles, ptr %elements, i64 %size) {
start:
  br label %tile
tile:
  %t = phi i64 [0, %start], [%next_t, %tile_done]
  %origin_at = getelementptr {i64, i64}, ptr %origins, i64 %t
  %origin = load {i64, i64}, ptr %origin_at
  %origin_read = extractvalue {i64, i64} %origin, 0
  %origin_write = extractvalue {i64, i64} %origin, 1
  %tile_from = getelementptr WORD, ptr %from, i64 %origin_read
  %tile_to = getelementptr WORD, ptr %to, i64 %origin_write
  br label %element
element:
  %e = phi i64 [0, %tile], [%next_e, %element]
  %offsets_at = getelementptr {i64, i64}, ptr %elements, i64 %e
  %offsets = load {i64, i64}, ptr %offsets_at
  %read = extractvalue {i64, i64} %offsets, 0
  %write = extractvalue {i64, i64} %offsets, 1
  %source = getelementptr WORD, ptr %tile_from, i64 %read
  %target = getelementptr WORD, ptr %tile_to, i64 %write
  %value = load WORD, ptr %source, align 1
  store WORD %value, ptr %target, align 1
  %next_e = add i64 %e, 1
  %more_elements = icmp ult i64 %next_e, %size
  br i1 %more_elements, label %element, label %tile_done
tile_done:
  %next_t = add i64 %t, 1
  %more_tiles = icmp ult i64 %next_t, %tiles
  br i1 %more_tiles, label %tile, label %done
done:
  ret void
}

; Any number of threads may run this on one job; each takes `step` tiles at a time until none is left.
; A job is permute's six arguments, then `step`, then the first tile that no thread has taken.
define void @shareWIDTH(ptr %job) {
start:
  %fields = load {ptr, ptr, ptr, i64, ptr, i64, i64}, ptr %job
  %to = extractvalue {ptr, ptr, ptr, i64, ptr, i64, i64} %fields, 0
  %from = extractvalue {ptr, ptr, ptr, i64, ptr, i64, i64} %fields, 1
  %origins = extractvalue {ptr, ptr, ptr, i64, ptr, i64, i64} %fields, 2
  %tiles = extractvalue {ptr, ptr, ptr, i64, ptr, i64, i64} %fields, 3
  %elements = extractvalue {ptr, ptr, ptr, i64, ptr, i64, i64} %fields, 4
  %size = extractvalue {ptr, ptr, ptr, i64, ptr, i64, i64} %fields, 5
  %step = extractvalue {ptr, ptr, ptr, i64, ptr, i64, i64} %fields, 6
  %next = getelementptr i64, ptr %job, i64 7
  br label %take
take:
  %first = atomicrmw add ptr %next, i64 %step monotonic
  %any = icmp ult i64 %first, %tiles
  br i1 %any, label %work, label %done
work:
  %left = sub i64 %tiles, %first
  %last = icmp ult i64 %left, %step
  %count = select i1 %last, i64 %left, i64 %step
  %mine = getelementptr {i64, i64}, ptr %origins, i64 %first
  call void @permuteWIDTH(ptr %to, ptr %from, ptr %mine, i64 %count, ptr %elements, i64 %size)
  br label %take
done:
  ret void
}
