import { BUDGET, MAKING_PLAIN, PARTS, UNSUPPORTED_CALLS, TRIALS } from './core';
import { defineModule } from './module';
import { BYTE_ORDER, MERGING } from './order';

export const NOT_A_NUMBER = "One or more scores can't be converted into double";

/** Defines lookUp(pattern, element), the value that a pattern of BY or GET leads to, or false. */
const PATTERNS = defineModule(
  [BUDGET, UNSUPPORTED_CALLS],
  `local function lookUp(pattern, element)
    if pattern == '#' then return element end
    local start, rest = string.match(pattern, '^([^*]*)%*(.*)$')
    if not start then return false end
    local ending, field = string.match(rest, '^(.-)%->(.+)$')
    local name = start .. element .. (ending or rest)
    spend(1)
    if fenceStart(name) ~= '' then fail(refusal('a pattern of SORT', name)) end
    if call('TYPE', name).ok ~= (field and 'hash' or 'string') then return false end
    if field then return call('HGET', name, field) end
    return call('GET', name)
  end`,
);

/** SORT and SORT_RO. Lua compares strings by the server's locale, just as SORT does unless it stores its result. */
export const SORTS = defineModule(
  [PARTS, MERGING, BYTE_ORDER, TRIALS, PATTERNS, MAKING_PLAIN],
  `local function sortIn(words)
    local sort, at = { gets = {}, places = { 2 }, offset = 0, count = -1 }, 3
    while words[at] do
      local word, operand = string.upper(words[at]), words[at + 1]
      if word == 'ASC' or word == 'DESC' then sort.isReversed = word == 'DESC' end
      if word == 'ALPHA' then sort.isAlpha = true end
      if word == 'GET' then sort.gets[#sort.gets + 1] = operand end
      if word == 'BY' then
        sort.by = operand
        sort.isUnsorted = sort.isUnsorted or not string.find(operand or '', '*', 1, true)
      elseif word == 'STORE' then
        sort.destination = operand
        sort.places[#sort.places + 1] = at + 1
      elseif word == 'LIMIT' then
        sort.offset = tonumber(operand or '')
        sort.count = tonumber(words[at + 2] or '')
      end
      at = at + (({ BY = 2, GET = 2, STORE = 2, LIMIT = 3 })[word] or 1)
    end
    tryOut(words, sort.places)
    return sort
  end
  -- In the key's own order, where it has one.
  local function elementsOf(key, type)
    if type == 'list' then
      spend(call('LLEN', key.name))
      return call('LRANGE', key.name, 0, -1)
    end
    local length, members = lengthOf(open(key.name, type), type), {}
    spend(length)
    if type == 'zset' then return (take(openSpans(key), 0, length, false)) end
    for _, part in ipairs(partsOf(key)) do append(members, call('SMEMBERS', part)) end
    return members
  end
  local function weightOf(value)
    local weight = (not value or value == '') and 0 or not string.find(value, '%s$') and tonumber(value)
    if not weight or weight ~= weight then fail("ERR ${NOT_A_NUMBER}") end
    return weight
  end
  local function sorted(elements, sort)
    local rows = {}
    for at, element in ipairs(elements) do
      local value = element
      if sort.by then value = lookUp(sort.by, element) end
      if not sort.isAlpha then value = weightOf(value) end
      rows[at] = { element = element, value = value, at = at }
    end
    local function precedes(a, b)
      if not sort.isAlpha then return a.value < b.value or (a.value == b.value and isBefore(a.element, b.element)) end
      if not a.value or not b.value then return b.value and true end
      if sort.destination then return isBefore(a.value, b.value) end
      return a.value < b.value
    end
    table.sort(rows, function(a, b)
      if precedes(a, b) then return not sort.isReversed end
      if precedes(b, a) then return sort.isReversed end
      return a.at < b.at
    end)
    for at, row in ipairs(rows) do elements[at] = row.element end
    return elements
  end
  function commands.SORT(words)
    local sort, key = sortIn(words), keys[words[2]]
    local type = exists(key) and (key.layout and key.layout.type or call('TYPE', key.name).ok) or 'set'
    if type ~= 'list' and type ~= 'zset' then type = 'set' end
    local elements, results = elementsOf(key, type), {}
    -- A set has no order to keep, and in a script Redis then sorts its members as texts.
    if sort.isUnsorted and type == 'set' then
      sort.isUnsorted = false
      sort.by = nil
      sort.isAlpha = true
    end
    if not sort.isUnsorted then sorted(elements, sort) end
    local first = math.max(sort.offset, 0) + 1
    for rank = first, sort.count < 0 and #elements or math.min(#elements, first + sort.count - 1) do
      local element = elements[sort.isUnsorted and sort.isReversed and #elements + 1 - rank or rank]
      for _, pattern in ipairs(sort.gets[1] and sort.gets or { '#' }) do results[#results + 1] = lookUp(pattern, element) end
    end
    if not sort.destination then return results end
    makePlain(keys[sort.destination])
    for _, result in ipairs(results) do call('RPUSH', sort.destination, result or '') end
    return #results
  end
  commands.SORT_RO = commands.SORT`,
);
