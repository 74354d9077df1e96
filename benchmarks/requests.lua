-- For wrk. Arguments: a URL with a %d in it, a manner, and how many numbers to put there in turn.
-- Requests are made ahead, or Lua would be what is measured.
local requests, at = {}, 0
local body = string.rep("x", 512)

local function many_headers(n)
  local lines = "X-Request-Id: " .. n .. "\r\n"
  for line = 1, 19 do lines = lines .. "X-Client-Detail-" .. line .. ": some value; q=0.9\r\n" end
  return lines
end

local manners = {
  get = function() return "GET", "\r\n" end,
  close = function() return "GET", "Connection: close\r\n\r\n" end,
  headers = function(n) return "GET", many_headers(n) .. "\r\n" end,
  post = function() return "POST", "Content-Length: 512\r\n\r\n" .. body end,
  chunks = function()
    local chunks = string.rep("80\r\n" .. body:sub(1, 128) .. "\r\n", 4)
    return "POST", "Transfer-Encoding: chunked\r\n\r\n" .. chunks .. "0\r\n\r\n"
  end,
}

function init(args)
  for n = 1, tonumber(args[3]) do
    local host, path = args[1]:format(n):match("//([^/]+)(.*)")
    local proxied = wrk.scheme == "http" and wrk.port
    local method, rest = manners[args[2]](n)
    requests[n] = method .. " " .. (proxied and "http://" .. host or "") .. path .. " HTTP/1.1\r\n"
      .. "Host: " .. host .. "\r\nUser-Agent: wrk/4\r\nAccept: */*\r\n" .. rest
  end
end

function request()
  at = at % #requests + 1
  return requests[at]
end

function done(summary, latency)
  local e = summary.errors
  print("result", summary.requests, summary.duration, latency:percentile(50),
        e.connect + e.read + e.write + e.status + e.timeout)
end
