import { defineModule } from '../../protocol/together/module';

// The library's replies are made for keyshard's client. These modules give a user's script the form that `redis.call` has.

/** Defines textOf(number), which is how the server spells a number that a script gives it. Versions differ in that. */
export const NUMBERS = defineModule(
  [],
  `local function textOf(number)
    if number % 1 == 0 and math.abs(number) < 2 ^ 53 then return string.format('%.0f', number) end
    return redis.call('ECHO', number)
  end`,
);

/** Defines inResp2(words, reply), which turns a reply of the library's into what `redis.call` gives under RESP2. */
export const RESP2 = defineModule(
  [NUMBERS],
  `local function inResp2(words, reply)
    local name = words[1]
    if name == 'HMSET' or name == 'RENAME' or name == 'TYPE' then return { ok = reply } end
    if name == 'HINCRBY' then return tonumber(reply) end
    if name == 'ZUNION' or name == 'ZINTER' or name == 'ZDIFF' then
      for at = 2, type(reply[2]) == 'table' and #reply or 0, 2 do reply[at] = textOf(reply[at].double) end
    end
    return reply
  end`,
);

/** Defines inResp3(words, reply), which turns such a RESP2 reply into its RESP3 form. `reply` must not be false. */
export const RESP3 = defineModule(
  [],
  `local function double(text) return text and { double = tonumber(text) } or nil end
  local function each(items, convert)
    for at = 1, #items do items[at] = convert(items[at]) or nil end
    return items
  end
  local function itself(item) return item end
  local function inPairs(items, convert)
    local list = {}
    for at = 2, #items, 2 do list[at / 2] = { items[at - 1], convert(items[at]) } end
    return list
  end
  local function withLast(items, convert)
    if items[1] then items[#items] = convert(items[#items]) end
    return items
  end
  local function position(item) return type(item) == 'table' and each(item, double) or item end
  local function hasScores(words)
    local name = words[1]
    local first = (name == 'ZUNION' or name == 'ZINTER' or name == 'ZDIFF') and 3 + words[2] or name == 'ZRANDMEMBER' and 4 or 5
    for at = first, #words do
      if string.upper(words[at]) == 'WITHSCORES' then return true end
    end
  end
  local FORMS = {}
  local function defineForm(names, form)
    for name in string.gmatch(names, '%S+') do FORMS[name] = form end
  end
  defineForm('HGETALL', function(items)
    local map = {}
    for at = 1, #items, 2 do map[items[at]] = items[at + 1] end
    return { map = map }
  end)
  defineForm('SDIFF SINTER SMEMBERS SPOP SUNION', function(members)
    local set = {}
    for _, member in ipairs(members) do set[member] = true end
    return { set = set }
  end)
  defineForm('ZMSCORE', function(scores) return each(scores, double) end)
  defineForm('HRANDFIELD', function(items, words) return words[4] and inPairs(items, itself) or items end)
  defineForm('BZPOPMAX BZPOPMIN ZRANK ZREVRANK', function(items) return withLast(items, double) end)
  defineForm('ZPOPMAX ZPOPMIN', function(items, words) return words[3] and inPairs(items, double) or withLast(items, double) end)
  defineForm('BZMPOP ZMPOP', function(reply)
    return { reply[1], each(reply[2], function(element) return withLast(element, double) end) }
  end)
  defineForm('ZDIFF ZINTER ZRANDMEMBER ZRANGE ZRANGEBYSCORE ZREVRANGE ZREVRANGEBYSCORE ZUNION', function(items, words)
    return hasScores(words) and inPairs(items, double) or items
  end)
  defineForm('GEOPOS', function(items) return each(items, position) end)
  defineForm('GEORADIUS GEORADIUS_RO GEORADIUSBYMEMBER GEORADIUSBYMEMBER_RO GEOSEARCH', function(hits)
    return each(hits, function(hit) return type(hit) == 'table' and withLast(hit, position) or hit end)
  end)
  local function inResp3(words, reply)
    local name = words[1]
    if type(reply) == 'table' then return FORMS[name] and FORMS[name](reply, words) or each(reply, itself) end
    local isScore = type(reply) == 'string' and (name == 'ZSCORE' or name == 'ZINCRBY' or name == 'ZADD')
    return isScore and double(reply) or reply
  end`,
);
