import { ALL_OR_NONE, BUDGET, ENDING, PARTS } from './core';
import { defineModule } from './module';

// Commands on a key as a whole that hashes, sets and sorted sets have in common.

/** The most random elements that a negative count may ask for. Redis streams its reply, but ours is built in memory. */
export const MAX_REPEATS = 10_000_000;

/** One step of a scan visits no more parts than this, however few elements they give. */
const PARTS_IN_A_STEP = 64;

export const LENGTHS = defineModule(
  [PARTS],
  `for type, name in pairs(LENGTH) do
    commands[name] = function(words) return lengthOf(open(words[2], type), type) end
  end`,
);

export const WHOLE_READS = defineModule(
  [PARTS, BUDGET],
  `local function readAll(type)
    return function(words)
      local key, items = open(words[2], type), {}
      -- Counting first spares a key that is too big the reading of any part.
      for _, part in ipairs(isLimited and partsOf(key) or {}) do spend(call(LENGTH[type], part)) end
      for _, part in ipairs(partsOf(key)) do
        local own = call(words[1], part)
        spendBytes(own)
        append(items, own)
      end
      return items
    end
  end
  commands.HGETALL = readAll('hash')
  commands.HKEYS = commands.HGETALL
  commands.HVALS = commands.HGETALL
  commands.SMEMBERS = readAll('set')`,
);

/** A cursor here is a part's own, times the number of parts, plus that part's index. */
export const SCANS = defineModule(
  [PARTS],
  `local function scan(type)
    return function(words)
      local parts, items = partsOf(open(words[2], type)), {}
      local index, wanted = words[3] % #parts, 10
      for at = 4, #words do
        if string.upper(words[at]) == 'COUNT' then wanted = tonumber(words[at + 1] or '') or wanted end
      end
      local cursor = string.format('%.0f', (words[3] - index) / #parts)
      for _ = 1, ${PARTS_IN_A_STEP} do
        local page = call(words[1], parts[index + 1], cursor, unpack(words, 4))
        cursor = page[1]
        append(items, page[2])
        if cursor == '0' then index = index + 1 end
        if index == #parts then return { '0', items } end
        if cursor ~= '0' or #items >= math.max(wanted, 1) then break end
      end
      return { string.format('%.0f', cursor * #parts + index), items }
    end
  end
  commands.HSCAN = scan('hash')
  commands.SSCAN = scan('set')
  commands.ZSCAN = scan('zset')`,
);

/** Each part gives its share of the draws, in proportion to its length, so every element is as likely as any other. */
export const DRAWS = defineModule(
  [PARTS, BUDGET, ENDING, ALL_OR_NONE],
  `-- Sorted positions among all elements. Those of a negative count may repeat.
  local function ticketsFor(count, total)
    local tickets, isTaken = {}, {}
    for at = 1, -count do tickets[at] = math.random(total) end
    -- Floyd's way of choosing distinct numbers.
    for top = total - count + 1, total do
      local ticket = math.random(top)
      if isTaken[ticket] then ticket = top end
      isTaken[ticket] = true
      tickets[#tickets + 1] = ticket
    end
    table.sort(tickets)
    return tickets
  end
  local function shuffle(items, width)
    for last = #items / width, 2, -1 do
      local chosen = math.random(last)
      for offset = 1 - width, 0 do
        local a, b = last * width + offset, chosen * width + offset
        items[a], items[b] = items[b], items[a]
      end
    end
  end
  local function draw(key, type, words)
    local parts, lengths, total, items = partsOf(key), {}, 0, {}
    for at, part in ipairs(parts) do
      lengths[at] = call(LENGTH[type], part)
      total = total + lengths[at]
    end
    local count = math.min(tonumber(words[3] or 1), total)
    if total == 0 then return items end
    spend(math.abs(count))
    if count < -${MAX_REPEATS} then fail('ERR value is out of range') end
    local tickets, nextTicket, passed, draws = ticketsFor(count, total), 1, 0, {}
    for at, part in ipairs(parts) do
      local first = nextTicket
      passed = passed + lengths[at]
      while tickets[nextTicket] and tickets[nextTicket] <= passed do nextTicket = nextTicket + 1 end
      local share = count < 0 and first - nextTicket or nextTicket - first
      if share ~= 0 then draws[#draws + 1] = { words[1], part, share, unpack(words, 4) } end
    end
    for _, drawn in ipairs(callAll(draws)) do append(items, drawn) end
    shuffle(items, words[4] and 2 or 1)
    return items
  end
  local function drawing(type)
    return function(words)
      local key = open(words[2], type)
      local items = draw(key, type, words)
      if words[1] == 'SPOP' and items[1] then afterRemoval(key) end
      return words[3] and items or items[1] or false
    end
  end
  commands.HRANDFIELD = drawing('hash')
  commands.SRANDMEMBER = drawing('set')
  commands.SPOP = commands.SRANDMEMBER
  commands.ZRANDMEMBER = drawing('zset')`,
);
