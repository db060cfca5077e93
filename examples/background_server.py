"""Starts a web server in a Run that has no network access, and reaches it through a forwarded port."""

import asyncio

import sandboxd


async def get(port: int) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    response = await reader.read()
    writer.close()
    return response.decode()


async def main() -> None:
    async with sandboxd.AsyncClient() as client, client.create_run() as run:
        await run.files.write("index.html", "Hello from the Run")
        server = await run.start(["python3", "-u", "-m", "http.server", "8000"])
        async for chunk in server:
            if b"Serving" in chunk.data:
                break
        async with run.forward(8000) as forward:
            print(await get(forward.port))


asyncio.run(main())
