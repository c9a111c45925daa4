import { BUDGET, CLEARING, PARTS } from './core';
import { defineModule } from './module';
import { BYTE_ORDER } from './order';
import { ROUTING } from './routing';
import { RANGE_READING } from './sorted-commands';

// Unions, intersections and differences, and the commands that store a result.

/** Defines store(name, type, members, scores), which replaces a key of any type or layout, and gives its new length. */
export const STORING = defineModule(
  [CLEARING, ROUTING],
  `local function store(name, type, members, scores)
    clear(keys[name])
    local key = open(name, type, members[1] ~= nil)
    for at, member in ipairs(members) do
      if scores then call('ZADD', partFor(key, member), scores[at], member) else call('SADD', partFor(key, member), member) end
    end
    return #members
  end`,
);

export const RANGE_STORES = defineModule(
  [RANGE_READING, STORING],
  `function commands.ZRANGESTORE(words)
    local members, scores = readRange(words, 3)
    return store(words[2], 'zset', members, scores)
  end`,
);

/**
 * Defines operandsIn(words, first, last, takesScores), and combine(operation, operands, aggregate, most), which gives
 * the members of the result in no order, and their scores by member. It follows Redis step by step, for the same rounding.
 */
const COMBINING = defineModule(
  [PARTS, ROUTING, BUDGET],
  `local function operandsIn(words, first, last, takesScores)
    local operands = {}
    for at = first, last do
      local key = keys[words[at]]
      local held = key.layout and key.layout.type or call('TYPE', key.name).ok
      local type = takesScores and held ~= 'set' and 'zset' or 'set'
      operands[#operands + 1] = { key = open(key.name, type), type = type, size = lengthOf(key, type), weight = 1, at = at }
    end
    return operands
  end
  -- A set's members count as 1.
  local function scoreIn(operand, member)
    local part = partFor(operand.key, member)
    if operand.type == 'set' then return call('SISMEMBER', part, member) == 1 and 1 end
    return tonumber(call('ZSCORE', part, member) or '')
  end
  -- It stops once visit returns true.
  local function eachElement(operand, visit)
    local width = operand.type == 'set' and 1 or 2
    for _, part in ipairs(partsOf(operand.key)) do
      local items = width == 1 and call('SMEMBERS', part) or call('ZRANGE', part, 0, -1, 'WITHSCORES')
      for at = 1, #items, width do
        if visit(items[at], width == 1 and 1 or tonumber(items[at + 1])) then return end
      end
    end
  end
  -- As in Redis, infinities that cancel out give 0.
  local function orZero(score) return score == score and score or 0 end
  local function aggregated(aggregate, total, score)
    if aggregate == 'SUM' then return orZero(total + score) end
    if aggregate == 'MIN' then return score < total and score or total end
    return score > total and score or total
  end
  local function isSmaller(a, b) return a.size < b.size or (a.size == b.size and a.at < b.at) end
  local function combine(operation, operands, aggregate, most)
    local members, scores = {}, {}
    local function put(member, score)
      if not scores[member] then members[#members + 1] = member end
      scores[member] = score
    end
    if operation ~= 'diff' then table.sort(operands, isSmaller) end
    if operation == 'union' then
      for _, operand in ipairs(operands) do spend(operand.size) end
      for _, operand in ipairs(operands) do
        eachElement(operand, function(member, own)
          local score = orZero(own * operand.weight)
          put(member, scores[member] and aggregated(aggregate, scores[member], score) or score)
        end)
      end
      return members, scores
    end
    spend(operands[1].size * #operands)
    eachElement(operands[1], function(member, own)
      local total = orZero(own * operands[1].weight)
      for at = 2, #operands do
        local score = scoreIn(operands[at], member)
        if (operation == 'inter') ~= (score and true or false) then return end
        if score then total = aggregated(aggregate, total, score * operands[at].weight) end
      end
      put(member, total)
      return #members == most
    end)
    return members, scores
  end`,
);

/**
 * The unions, intersections and differences of sets and sorted sets. BADOPTIONS stands in for such a sorted-set command
 * whose options are bad. Its arguments are the error and the operands: Redis reports an operand of the wrong type
 * first.
 */
export const ALGEBRA = defineModule(
  [COMBINING, STORING, BYTE_ORDER],
  `local function counted(words, countAt, takesScores)
    local last = countAt + words[countAt]
    local operands = operandsIn(words, countAt + 1, last, takesScores)
    local options = { aggregate = 'SUM' }
    for at = last + 1, #words do
      local word = string.upper(words[at])
      if word == 'AGGREGATE' then options.aggregate = string.upper(words[at + 1]) end
      if word == 'LIMIT' then options.most = tonumber(words[at + 1]) end
      if word == 'WITHSCORES' then options.withScores = true end
      for index, operand in ipairs(word == 'WEIGHTS' and operands or {}) do operand.weight = tonumber(words[at + index]) end
    end
    return operands, options
  end
  local function defineAll(operation, onSets, onSortedSets)
    commands[onSets] = function(words) return (combine(operation, operandsIn(words, 2, #words), 'SUM')) end
    commands[onSets .. 'STORE'] = function(words)
      return store(words[2], 'set', (combine(operation, operandsIn(words, 3, #words), 'SUM')))
    end
    commands[onSortedSets] = function(words)
      local operands, options = counted(words, 2, true)
      local members, scores = combine(operation, operands, options.aggregate)
      table.sort(members, function(a, b) return scores[a] < scores[b] or (scores[a] == scores[b] and isBefore(a, b)) end)
      if not options.withScores then return members end
      local items = {}
      -- The server spells a double itself, and versions differ in how they do.
      for _, member in ipairs(members) do append(items, { member, { double = scores[member] } }) end
      return items
    end
    commands[onSortedSets .. 'STORE'] = function(words)
      local operands, options = counted(words, 3, true)
      local members, scores = combine(operation, operands, options.aggregate)
      local texts = {}
      for at, member in ipairs(members) do texts[at] = string.format('%.17g', scores[member]) end
      return store(words[2], 'zset', members, texts)
    end
  end
  defineAll('union', 'SUNION', 'ZUNION')
  defineAll('inter', 'SINTER', 'ZINTER')
  defineAll('diff', 'SDIFF', 'ZDIFF')
  function commands.SINTERCARD(words)
    local operands, options = counted(words, 2, words[1] == 'ZINTERCARD')
    return #combine('inter', operands, 'SUM', options.most)
  end
  commands.ZINTERCARD = commands.SINTERCARD
  function commands.BADOPTIONS(words)
    operandsIn(words, 3, #words, true)
    fail(words[2])
  end`,
);
