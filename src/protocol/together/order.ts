import { BATCH_ELEMENTS } from '../../redis/batches';
import { PARTS } from './core';
import { defineModule } from './module';

// Reads a sorted set's parts as one list, in either direction.

/** Up to this many elements are skipped by reading them, and more by a search. */
const NEAR = 200;

/** Defines isBefore(a, b), Redis's order of members with one score. Lua's own comparison follows the server's locale. */
export const BYTE_ORDER = defineModule(
  [],
  `local function isBefore(a, b)
    for at = 1, math.min(#a, #b) do
      local x, y = string.byte(a, at), string.byte(b, at)
      if x ~= y then return x < y end
    end
    return #a < #b
  end`,
);

/**
 * Defines countAhead(part, member, score, isReversed, countsItself): how many elements of one Redis key come before an
 * element, which need not be in that key. It makes a binary search among the members with that score.
 */
export const COUNTING_AHEAD = defineModule(
  [BYTE_ORDER],
  `local function countAhead(part, member, score, isReversed, countsItself)
    local call, beyond = redis.call, '(' .. score
    local low = isReversed and call('ZCOUNT', part, beyond, '+inf') or call('ZCOUNT', part, '-inf', beyond)
    local high = low + call('ZCOUNT', part, score, score)
    while low < high do
      local middle = math.floor((low + high) / 2)
      local other = call(isReversed and 'ZREVRANGE' or 'ZRANGE', part, middle, middle)[1]
      if other == member then return countsItself and middle + 1 or middle end
      if isBefore(other, member) ~= isReversed then low = middle + 1 else high = middle end
    end
    return low
  end`,
);

/**
 * A *span* is what is left to read of one part: its ranks from `at` up to `stop`, counted in the direction of reading.
 * Defines:
 * - spansOf(key, by, min, max, isReversed), the spans of a window, and how many elements they hold. `by` is BYSCORE or
 *   BYLEX, or nil for the whole set.
 * - openSpans(key), spans of the whole set that have not been measured. They are good only for `take` near the start.
 * - skip(spans, count, isReversed), which moves spans past their first `count` elements.
 */
export const SPANS = defineModule(
  [PARTS, COUNTING_AHEAD],
  `local none = {}
  -- A merge keeps its page of the part in items, and its place there in index and value.
  local function spanOf(part, at, stop) return { part = part, at = at, stop = stop, items = none, index = 0, value = 0 } end
  local function spansOf(key, by, min, max, isReversed)
    local spans, total = {}, 0
    local counter = by == 'BYLEX' and 'ZLEXCOUNT' or 'ZCOUNT'
    for _, part in ipairs(partsOf(key)) do
      local size = by and call(counter, part, min, max) or call('ZCARD', part)
      local at = 0
      if size > 0 and by and isReversed then
        at = call(counter, part, min, by == 'BYLEX' and '+' or '+inf') - size
      elseif size > 0 and by then
        at = call(counter, part, by == 'BYLEX' and '-' or '-inf', max) - size
      end
      if size > 0 then spans[#spans + 1] = spanOf(part, at, at + size) end
      total = total + size
    end
    return spans, total
  end
  local function openSpans(key)
    local spans = {}
    for at, part in ipairs(partsOf(key)) do spans[at] = spanOf(part, 0, math.huge) end
    return spans
  end
  -- What is to be skipped lies below each span's limit. Parts are alike, so the element at the matching depth of one
  -- is a good guess at the end of it, and counting in all of them shows which side the guess fell on.
  local function skip(spans, count, isReversed)
    for _, span in ipairs(spans) do span.limit = span.stop end
    while count > 0 do
      local widest, total = spans[1], 0
      for _, span in ipairs(spans) do
        total = total + span.limit - span.at
        if span.limit - span.at > widest.limit - widest.at then widest = span end
      end
      if total <= count then
        for _, span in ipairs(spans) do span.at = span.limit end
        return
      end
      local rank = widest.at + math.floor((widest.limit - widest.at) * count / total)
      local guess = call(isReversed and 'ZREVRANGE' or 'ZRANGE', widest.part, rank, rank, 'WITHSCORES')
      local ahead = 0
      for _, span in ipairs(spans) do
        local cut = span.limit > span.at and countAhead(span.part, guess[1], guess[2], isReversed) or 0
        span.cut = math.max(span.at, math.min(cut, span.limit))
        ahead = ahead + span.cut - span.at
      end
      local side = ahead < count and 'at' or 'limit'
      for _, span in ipairs(spans) do span[side] = span.cut end
      if side == 'at' then
        widest.at = widest.at + 1
        count = count - ahead - 1
      end
    end
  end`,
);

/**
 * Defines take(spans, offset, count, isReversed), which merges the spans by a heap. It gives the members from `offset` on,
 * their scores, and the part of each.
 */
export const MERGING = defineModule(
  [SPANS],
  `local function take(spans, offset, count, isReversed)
    local members, scores, parts, heap = {}, {}, {}, {}
    if count <= 0 then return members, scores, parts end
    if offset > ${NEAR} then
      skip(spans, offset, isReversed)
      offset = 0
    end
    local range, sign = isReversed and 'ZREVRANGE' or 'ZRANGE', isReversed and -1 or 1
    local firstPage = math.min(math.ceil((offset + count) / #spans), ${BATCH_ELEMENTS})
    -- Steps to a span's next element, reading a page if need be. False once the span is used up.
    local function advance(span)
      local items, index = span.items, span.index + 2
      if not items[index] then
        local at = span.at
        local size = math.min(math.max(firstPage, #items), span.stop - at, ${BATCH_ELEMENTS})
        items = size > 0 and call(range, span.part, at, at + size - 1, 'WITHSCORES') or {}
        span.at = at + size
        if #items < 2 * size then span.stop = span.at end
        span.items = items
        index = 1
        if not items[1] then return false end
      end
      span.index = index
      span.value = sign * items[index + 1]
      return true
    end
    local function winsTie(a, b) return isBefore(a.items[a.index], b.items[b.index]) ~= isReversed end
    local function sink(at, size)
      local span, child = heap[at], 2 * at
      while child <= size do
        local first, other = heap[child], child < size and heap[child + 1]
        if other and (other.value < first.value or other.value == first.value and winsTie(other, first)) then
          first = other
          child = child + 1
        end
        if first.value > span.value or first.value == span.value and winsTie(span, first) then break end
        heap[at] = first
        at = child
        child = 2 * at
      end
      heap[at] = span
    end
    local size = 0
    for _, span in ipairs(spans) do
      if advance(span) then
        size = size + 1
        heap[size] = span
      end
    end
    for at = math.floor(size / 2), 1, -1 do sink(at, size) end
    for taken = 1 - offset, count do
      if size == 0 then break end
      local span = heap[1]
      if taken > 0 then
        members[taken] = span.items[span.index]
        scores[taken] = span.items[span.index + 1]
        parts[taken] = span.part
      end
      if taken < count and not advance(span) then
        heap[1] = heap[size]
        size = size - 1
      end
      sink(1, size)
    end
    return members, scores, parts
  end
  local function interleaved(members, scores)
    local items = {}
    for at, member in ipairs(members) do
      items[2 * at - 1] = member
      items[2 * at] = scores[at]
    end
    return items
  end`,
);

/** The ranks below this need no measured spans. */
export const FIRST_RANKS = NEAR;
