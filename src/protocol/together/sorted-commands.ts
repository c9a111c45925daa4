import { ALL_OR_NONE, BUDGET, ENDING, PARTS } from './core';
import { defineModule } from './module';
import { COUNTING_AHEAD, FIRST_RANKS, MERGING, SPANS } from './order';
import { ROUTING } from './routing';

// Sorted-set commands that depend on the order of the elements.

export const COUNTS = defineModule(
  [PARTS],
  `function commands.ZCOUNT(words)
    local count = 0
    for _, part in ipairs(partsOf(open(words[2], 'zset'))) do count = count + call(words[1], part, words[3], words[4]) end
    return count
  end
  commands.ZLEXCOUNT = commands.ZCOUNT`,
);

export const RANKS = defineModule(
  [PARTS, ROUTING, COUNTING_AHEAD],
  `function commands.ZRANK(words)
    local key, member, rank = open(words[2], 'zset'), words[3], 0
    local score = call('ZSCORE', partFor(key, member), member)
    if not score then return false end
    for _, part in ipairs(partsOf(key)) do rank = rank + countAhead(part, member, score, words[1] == 'ZREVRANK') end
    return words[4] and { rank, score } or rank
  end
  commands.ZREVRANK = commands.ZRANK`,
);

/** Defines extentOf(start, stop, total): the offset and the count of a range of ranks, which may count from the end. */
const EXTENT = defineModule(
  [],
  `local function extentOf(start, stop, total)
    local offset = math.max(0, start < 0 and total + start or start)
    local last = math.min(total - 1, stop < 0 and total + stop or stop)
    return offset, math.max(0, last - offset + 1)
  end`,
);

/**
 * Defines readRange(words, keyAt, by, isReversed), which gives the members, the scores, and whether WITHSCORES is among
 * the words. The last two arguments are what the command's name settles.
 */
export const RANGE_READING = defineModule(
  [MERGING, EXTENT, BUDGET],
  `local function reverse(list)
    for at = 1, #list / 2 do list[at], list[#list + 1 - at] = list[#list + 1 - at], list[at] end
    return list
  end
  local function readRanks(key, start, stop, isReversed)
    if start >= 0 and start <= stop and stop < ${FIRST_RANKS} then
      return take(openSpans(key), start, stop - start + 1, isReversed)
    end
    local spans, total = spansOf(key)
    local offset, count = extentOf(start, stop, total)
    spend(count)
    local fromEnd = total - offset - count
    if offset <= fromEnd then return take(spans, offset, count, isReversed) end
    local members, scores = take(spans, fromEnd, count, not isReversed)
    return reverse(members), reverse(scores)
  end
  local function readWindow(key, by, from, to, isReversed, offset, most)
    local spans, total = spansOf(key, by, isReversed and to or from, isReversed and from or to, isReversed)
    local count = offset < 0 and 0 or math.max(0, total - offset)
    if most >= 0 then count = math.min(count, most) end
    spend(count)
    return take(spans, offset, count, isReversed)
  end
  local function readRange(words, keyAt, by, isReversed)
    local key, from, to = open(words[keyAt], 'zset'), words[keyAt + 1], words[keyAt + 2]
    local offset, most, withScores = 0, -1, false
    for at = keyAt + 3, #words do
      local word = string.upper(words[at])
      if word == 'LIMIT' then
        offset = tonumber(words[at + 1])
        most = tonumber(words[at + 2])
      end
      if word == 'BYSCORE' or word == 'BYLEX' then by = word end
      isReversed = isReversed or word == 'REV'
      withScores = withScores or word == 'WITHSCORES'
    end
    local members, scores
    if by then
      members, scores = readWindow(key, by, from, to, isReversed or false, offset, most)
    else
      members, scores = readRanks(key, tonumber(from), tonumber(to), isReversed or false)
    end
    return members, scores, withScores
  end`,
);

export const RANGES = defineModule(
  [RANGE_READING],
  `local function ranging(by, isReversed)
    return function(words)
      local members, scores, withScores = readRange(words, 2, by, isReversed)
      return withScores and interleaved(members, scores) or members
    end
  end
  commands.ZRANGE = ranging()
  commands.ZREVRANGE = ranging(nil, true)
  commands.ZRANGEBYSCORE = ranging('BYSCORE')
  commands.ZREVRANGEBYSCORE = ranging('BYSCORE', true)
  commands.ZRANGEBYLEX = ranging('BYLEX')
  commands.ZREVRANGEBYLEX = ranging('BYLEX', true)`,
);

/** ORDEREDPAGE is ORDERED_PAGE of collections/sorted/scripts.ts for a whole key. */
export const PAGES = defineModule(
  [MERGING],
  `function commands.ORDEREDPAGE(words)
    local _, name, reverse, by, min, max, offset, count, member, score = unpack(words)
    local isReversed, remaining = reverse == '1', 0
    local spans, total = spansOf(open(name, 'zset'), ({ score = 'BYSCORE', lex = 'BYLEX' })[by], min, max, isReversed)
    for _, span in ipairs(spans) do
      local passed = member and countAhead(span.part, member, score, isReversed, true) or 0
      span.at = math.min(span.stop, math.max(span.at, passed))
      remaining = remaining + span.stop - span.at
    end
    local members, scores = take(spans, tonumber(offset), math.min(count, remaining - offset), isReversed)
    return { total - remaining, remaining, interleaved(members, scores) }
  end`,
);

export const POPS = defineModule(
  [MERGING, BUDGET, ENDING, ALL_OR_NONE],
  `local function pop(name, count, isReversed)
    local key = open(name, 'zset')
    -- A count of 0 must still fail on a plain key of another type, as measuring does.
    if count == 0 or count > ${FIRST_RANKS} then count = math.min(count, lengthOf(key, 'zset')) end
    spend(count)
    local members, scores, parts = take(openSpans(key), 0, count, isReversed)
    local removals = {}
    for at, member in ipairs(members) do removals[at] = { 'ZREM', parts[at], member } end
    callAll(removals)
    if members[1] then afterRemoval(key) end
    return members, scores
  end
  function commands.ZPOPMIN(words)
    return interleaved(pop(words[2], tonumber(words[3] or 1), words[1] == 'ZPOPMAX'))
  end
  commands.ZPOPMAX = commands.ZPOPMIN
  -- In a transaction or a script, a blocking pop does not wait.
  function commands.BZPOPMIN(words)
    for at = 2, #words - 1 do
      local members, scores = pop(words[at], 1, words[1] == 'BZPOPMAX')
      if members[1] then return { words[at], members[1], scores[1] } end
    end
    return false
  end
  commands.BZPOPMAX = commands.BZPOPMIN
  function commands.BZMPOP(words)
    table.remove(words, 2)
    return commands.ZMPOP(words)
  end
  function commands.ZMPOP(words)
    local lastKeyAt = 2 + words[2]
    local isReversed, count = string.upper(words[lastKeyAt + 1]) == 'MAX', tonumber(words[lastKeyAt + 3] or 1)
    for at = 3, lastKeyAt do
      local members, scores = pop(words[at], count, isReversed)
      local elements = {}
      for index, member in ipairs(members) do elements[index] = { member, scores[index] } end
      if elements[1] then return { words[at], elements } end
      -- A key that gave nothing has cost nothing.
      spend(count > ${FIRST_RANKS} and 0 or -count)
    end
    return false
  end`,
);

export const RANGE_REMOVALS = defineModule(
  [SPANS, EXTENT, BUDGET, ENDING],
  `local function spansOfRanks(key, start, stop)
    local spans, total = spansOf(key)
    local offset, count = extentOf(start, stop, total)
    if count == 0 then return {}, 0 end
    spend(count)
    skip(spans, offset, false)
    for _, span in ipairs(spans) do span.first = span.at end
    skip(spans, count, false)
    for _, span in ipairs(spans) do span.at, span.stop = span.first, span.at end
    return spans, count
  end
  local function removing(by)
    return function(words)
      local key, spans, count = open(words[2], 'zset')
      if by then
        spans, count = spansOf(key, by, words[3], words[4], false)
        spend(count)
      else
        spans, count = spansOfRanks(key, tonumber(words[3]), tonumber(words[4]))
      end
      for _, span in ipairs(spans) do
        if span.at < span.stop then call('ZREMRANGEBYRANK', span.part, span.at, span.stop - 1) end
      end
      if count > 0 then afterRemoval(key) end
      return count
    end
  end
  commands.ZREMRANGEBYRANK = removing()
  commands.ZREMRANGEBYSCORE = removing('BYSCORE')
  commands.ZREMRANGEBYLEX = removing('BYLEX')`,
);
