import { defineModule } from './module';

// Searches one part of a GEO set, and says where each hit belongs among the hits of all parts. The server decides what
// is a hit. Without ASC or DESC, the server lists hits cell by cell of a grid, whose cell size follows from the size of
// the search. That order is worked out again here.

export const EARTH_RADIUS_METERS = 6372797.560856;
export const MOST_LATITUDE = 85.05112878;
export const METERS_IN: Readonly<Record<string, number>> = { m: 1, km: 1000, ft: 0.3048, mi: 1609.34 };

const UNITS = Object.entries(METERS_IN).map(([unit, meters]) => `${unit} = ${meters}`);

/** Defines METERS, by unit, and metersBetween(a, b), for two places. A *place* is a longitude and a latitude, as numbers. */
export const DISTANCES = defineModule(
  [],
  `local METERS, EARTH = { ${UNITS.join(', ')} }, ${EARTH_RADIUS_METERS}
  local function metersBetween(a, b)
    local across = math.sin((math.rad(b[1]) - math.rad(a[1])) / 2)
    local up = math.sin((math.rad(b[2]) - math.rad(a[2])) / 2)
    return 2 * EARTH * math.asin(math.sqrt(up * up + math.cos(math.rad(a[2])) * math.cos(math.rad(b[2])) * across * across))
  end
  local function placeOf(texts) return { tonumber(texts[1]), tonumber(texts[2]) } end`,
);

/**
 * Defines areaOf(from, shape), for the words after FROMLONLAT and those from BYRADIUS, BYBOX or BYPOLYGON on. An area has
 * its `centre`, its `reach` in meters, and its corners `low` and `high`.
 */
const AREAS = defineModule(
  [DISTANCES],
  `local function polygonArea(shape)
    local low, high, x, y, z = { 180, 90 }, { -180, -90 }, 0, 0, 0
    for at = 3, #shape, 2 do
      local corner = placeOf({ shape[at], shape[at + 1] })
      for axis = 1, 2 do
        low[axis] = math.min(low[axis], corner[axis])
        high[axis] = math.max(high[axis], corner[axis])
      end
      local longitude, latitude = math.rad(corner[1]), math.rad(corner[2])
      x = x + math.cos(latitude) * math.cos(longitude)
      y = y + math.cos(latitude) * math.sin(longitude)
      z = z + math.sin(latitude)
    end
    local centre, reach = { math.deg(math.atan2(y, x)), math.deg(math.atan2(z, math.sqrt(x * x + y * y))) }, 0
    for _, corner in ipairs({ low, high, { low[1], high[2] }, { high[1], low[2] } }) do
      reach = math.max(reach, metersBetween(centre, corner))
    end
    return { centre = centre, reach = reach, low = low, high = high }
  end
  local function areaOf(from, shape)
    if shape[1] == 'BYPOLYGON' then return polygonArea(shape) end
    local centre, unit, isBox = placeOf(from), METERS[string.lower(shape[#shape])], shape[1] == 'BYBOX'
    local halfWidth, halfHeight = shape[2] * unit / (isBox and 2 or 1), shape[#shape - 1] * unit / (isBox and 2 or 1)
    local up = math.deg(halfHeight / EARTH)
    -- Degrees of longitude are shortest at the edge that is nearer to a pole.
    local across = math.deg(halfWidth / EARTH / math.cos(math.rad(math.abs(centre[2]) + up)))
    local reach = isBox and math.sqrt(halfWidth ^ 2 + halfHeight ^ 2) or halfWidth
    return { centre = centre, reach = reach, low = { centre[1] - across, centre[2] - up }, high = { centre[1] + across, centre[2] + up } }
  end`,
);

/**
 * Defines cellRanker(area). It gives a function from a place to the rank of its cell, in the order in which Redis
 * searches the nine cells around the centre.
 */
const CELLS = defineModule(
  [],
  `local LIMITS, HALF_THE_EQUATOR = { 180, ${MOST_LATITUDE} }, 20037726.37
  -- The centre, north, south, east, west, and the corners, as steps in longitude and latitude.
  local CELL_ORDER = { { 0, 0 }, { 0, 1 }, { 0, -1 }, { 1, 0 }, { -1, 0 }, { 1, 1 }, { -1, 1 }, { 1, -1 }, { -1, -1 } }
  local function cellOf(place, axis, cells) return math.floor((place[axis] + LIMITS[axis]) / (2 * LIMITS[axis]) * cells) end
  local function coversArea(area, cells)
    for axis = 1, 2 do
      local own, size = cellOf(area.centre, axis, cells), 2 * LIMITS[axis] / cells
      local low, high = (own - 1) % cells * size - LIMITS[axis], ((own + 1) % cells + 1) * size - LIMITS[axis]
      if low > area.low[axis] or high < area.high[axis] then return false end
    end
    return true
  end
  local function cellsAcross(area)
    local bits, latitude = 26, math.abs(area.centre[2])
    if area.reach > 0 then
      local doublings = 0
      while area.reach * 2 ^ doublings < HALF_THE_EQUATOR do doublings = doublings + 1 end
      bits = math.max(1, math.min(26, doublings - 1 - (latitude > 66 and 1 or 0) - (latitude > 80 and 1 or 0)))
    end
    return 2 ^ ((bits == 1 or coversArea(area, 2 ^ bits)) and bits or bits - 1)
  end
  local function cellRanker(area)
    local cells = cellsAcross(area)
    local x, y = cellOf(area.centre, 1, cells), cellOf(area.centre, 2, cells)
    return function(place)
      local dx, dy = cellOf(place, 1, cells) - x, cellOf(place, 2, cells) - y
      for rank, step in ipairs(CELL_ORDER) do
        if (dx - step[1]) % cells == 0 and (dy - step[2]) % cells == 0 then return rank end
      end
      return 0
    end
  end`,
);

/**
 * Defines searchIn(words, first), which reads the options of a search that the server has accepted, from that place on.
 * A search has `from` or `member`, `shape`, `order`, `count` and `destination`, and each other option by its name.
 * Also defines wordsOf(search), which are its centre and its shape as GEOSEARCH takes them.
 */
export const SEARCHES = defineModule(
  [],
  `local OPERANDS = { FROMMEMBER = 1, FROMLONLAT = 2, BYRADIUS = 2, BYBOX = 3, COUNT = 1, STORE = 1, STOREDIST = 1 }
  local function searchIn(words, at)
    local search = {}
    while words[at] do
      local word = string.upper(words[at])
      local last = at + (word == 'BYPOLYGON' and 1 + 2 * words[at + 1] or OPERANDS[word] or 0)
      if word == 'STOREDIST' and words[1] == 'GEOSEARCHSTORE' then last = at end
      if word == 'FROMMEMBER' then search.member = words[last]
      elseif word == 'FROMLONLAT' then search.from = { unpack(words, at + 1, last) }
      elseif string.sub(word, 1, 2) == 'BY' then search.shape = { word, unpack(words, at + 1, last) }
      elseif word == 'ASC' or word == 'DESC' then search.order = word
      elseif word == 'COUNT' then search.count = words[last]
      elseif last > at then
        search.destination = words[last]
        search.STOREDIST = word == 'STOREDIST'
      else search[word] = true end
      at = last + 1
    end
    if search.count and not search.ANY then search.order = search.order or 'ASC' end
    return search
  end
  local function wordsOf(search)
    if not search.from then return { unpack(search.shape) } end
    return { 'FROMLONLAT', search.from[1], search.from[2], unpack(search.shape) }
  end`,
);

/**
 * Defines addHits(hits, part, search). A *hit* is a list: 1 the member, 2 its distance, 3 its score and 4 its position,
 * as Redis gives them, then 5 the rank of its cell and 6 its exact distance, since Redis's own has only four decimals.
 */
export const HITS = defineModule(
  [AREAS, CELLS, SEARCHES],
  `local function addHits(hits, part, search)
    local area, words = areaOf(search.from, search.shape), wordsOf(search)
    local rankOf = cellRanker(area)
    local limit = search.count and { 'COUNT', search.count, search.ANY and 'ANY' or search.order } or {}
    for _, word in ipairs(limit) do words[#words + 1] = word end
    for _, hit in ipairs(redis.call('GEOSEARCH', part, 'WITHDIST', 'WITHHASH', 'WITHCOORD', unpack(words))) do
      local place = placeOf(hit[4])
      hit[5] = rankOf(place)
      hit[6] = string.format('%.17g', metersBetween(area.centre, place))
      hits[#hits + 1] = hit
    end
    return hits
  end`,
);

/**
 * Defines distanceScores(scratch, words, items): what STOREDIST would store for some hits, which are given as a score
 * and a member each. A distance's last digit depends on the server's build, so the server works it out, in the scratch
 * key.
 */
export const DISTANCE_SCORES = defineModule(
  [],
  `local function distanceScores(scratch, words, items)
    local members = {}
    for at = 2, #items, 2 do members[at / 2] = items[at] end
    redis.call('ZADD', scratch, unpack(items))
    local stored = redis.pcall('GEOSEARCHSTORE', scratch, scratch, 'STOREDIST', unpack(words))
    local scores = redis.pcall('ZMSCORE', scratch, unpack(members))
    redis.call('DEL', scratch)
    if type(stored) == 'table' then error(stored) end
    return scores
  end`,
);
