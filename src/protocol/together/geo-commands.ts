import { BATCH_ELEMENTS } from '../../redis/batches';
import { STORING } from './algebra-commands';
import { BUDGET, PARTS, TRIALS } from './core';
import { DISTANCE_SCORES, DISTANCES, HITS } from './geo';
import { defineModule } from './module';
import { BYTE_ORDER } from './order';
import { ROUTING } from './routing';

/** GEOPOS, GEOHASH and GEODIST. It also defines positionOf(key, member). */
export const POSITIONS = defineModule(
  [ROUTING, DISTANCES],
  `local function positionOf(key, member) return call('GEOPOS', partFor(key, member), member)[1] end
  function commands.GEOPOS(words)
    local key, replies = open(words[2], 'zset'), {}
    for at = 3, #words do replies[at - 2] = call(words[1], partFor(key, words[at]), words[at])[1] end
    -- With no members, a plain key of another type must still fail.
    return #words > 2 and replies or call(words[1], partFor(key, ''))
  end
  commands.GEOHASH = commands.GEOPOS
  function commands.GEODIST(words)
    local key = open(words[2], 'zset')
    local one, other = positionOf(key, words[3]), positionOf(key, words[4])
    local unit = METERS[string.lower(words[5] or 'm')]
    return one and other and string.format('%.4f', metersBetween(placeOf(one), placeOf(other)) / unit)
  end`,
);

/** GEOHITS is GEO_HITS of collections/sorted/geo.ts for a whole key. */
export const GEO_SEARCHES = defineModule(
  [POSITIONS, HITS, PARTS, BUDGET, TRIALS, BYTE_ORDER, STORING, DISTANCE_SCORES],
  `local function hitsIn(key, search)
    local hits = {}
    for _, part in ipairs(partsOf(key)) do addHits(hits, part, search) end
    return hits
  end
  function commands.GEOHITS(words) return hitsIn(open(words[2], 'zset'), searchIn(words, 3)) end
  local function isListedBefore(a, b)
    if a[5] ~= b[5] then return a[5] < b[5] end
    return a[3] < b[3] or (a[3] == b[3] and isBefore(a[1], b[1]))
  end
  local function inOrder(hits, search)
    local sign = search.order == 'DESC' and -1 or 1
    local function cut()
      for at = #hits, (search.count or #hits) + 1, -1 do hits[at] = nil end
    end
    table.sort(hits, isListedBefore)
    if search.ANY then cut() end
    for at, hit in ipairs(hits) do
      hit.listedAt = at
      hit.distance = search.order and sign * hit[6] or 0
    end
    table.sort(hits, function(a, b) return a.distance < b.distance or (a.distance == b.distance and a.listedAt < b.listedAt) end)
    cut()
    return hits
  end
  local function storeHits(hits, search)
    local members, scores = {}, {}
    for first = 1, #hits, ${BATCH_ELEMENTS} do
      local items = {}
      for at = first, math.min(#hits, first + ${BATCH_ELEMENTS - 1}) do
        members[at] = hits[at][1]
        scores[at] = string.format('%.0f', hits[at][3])
        append(items, { scores[at], members[at] })
      end
      for at, score in ipairs(search.STOREDIST and distanceScores(scratch(), wordsOf(search), items) or {}) do
        scores[first + at - 1] = score
      end
    end
    return store(search.destination, 'zset', members, scores)
  end
  local function replyOf(hits, search)
    local replies, isNested = {}, search.WITHDIST or search.WITHHASH or search.WITHCOORD
    for at, hit in ipairs(hits) do
      local item = { hit[1] }
      for index, option in ipairs({ 'WITHDIST', 'WITHHASH', 'WITHCOORD' }) do
        if search[option] then item[#item + 1] = hit[index + 1] end
      end
      replies[at] = isNested and item or hit[1]
    end
    return replies
  end
  -- A part that has elements fails for a missing member, in the server's own words.
  local function centreAt(key, member)
    local position = positionOf(key, member)
    for _, part in ipairs(position and {} or partsOf(key)) do call('GEOSEARCH', part, 'FROMMEMBER', member, 'BYRADIUS', 0, 'm') end
    return position
  end
  -- The older commands have their centre and their radius at fixed places. The checks come in Redis's order.
  local function searchOf(words, key)
    local name = words[1]
    local optionsAt = ({ GEOSEARCH = 3, GEOSEARCHSTORE = 4, GEORADIUSBYMEMBER = 6, GEORADIUSBYMEMBER_RO = 6 })[name] or 7
    local places = name == 'GEOSEARCHSTORE' and { 2, 3 } or { 2 }
    for at = optionsAt, optionsAt > 4 and #words - 1 or 0 do
      local word = string.upper(words[at])
      if (word == 'STORE' or word == 'STOREDIST') and places[#places] ~= at then places[#places + 1] = at + 1 end
    end
    local memberAt = optionsAt == 6 and 3 or string.upper(words[optionsAt] or '') == 'FROMMEMBER' and optionsAt + 1
    local centre = memberAt and centreAt(key, words[memberAt])
    if centre and optionsAt == 6 then call('GEOSEARCH', scratch(), 'FROMLONLAT', 0, 0, 'BYRADIUS', words[4], words[5]) end
    tryOut(words, places)
    local search = searchIn(words, optionsAt)
    search.from = search.from or centre or search.member and centreAt(key, search.member)
    if optionsAt == 4 then search.destination = words[2] end
    if optionsAt == 7 then search.from = { words[3], words[4] } end
    if optionsAt > 4 then search.shape = { 'BYRADIUS', words[optionsAt - 2], words[optionsAt - 1] } end
    return search
  end
  function commands.GEOSEARCH(words)
    local key = open(words[words[1] == 'GEOSEARCHSTORE' and 3 or 2], 'zset')
    -- A search may have to look at every member, whatever it finds.
    local length = lengthOf(key, 'zset')
    spend(length)
    local search = searchOf(words, key)
    local hits = length > 0 and inOrder(hitsIn(key, search), search) or {}
    return search.destination and storeHits(hits, search) or replyOf(hits, search)
  end
  for _, name in ipairs({ 'GEOSEARCHSTORE', 'GEORADIUS', 'GEORADIUS_RO', 'GEORADIUSBYMEMBER', 'GEORADIUSBYMEMBER_RO' }) do
    commands[name] = commands.GEOSEARCH
  end`,
);
