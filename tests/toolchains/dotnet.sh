set_up() {
  variable "DOTNET_ROOT=$tools/dotnet/lib/dotnet"
  variable "PATH=$DOTNET_ROOT:$PATH"
  variable DOTNET_CLI_TELEMETRY_OPTOUT=1
  mkdir -p ~/.nuget/NuGet
  echo "<configuration><packageSources><clear/><add key='own' value='$registry'/></packageSources>
    <packageSourceCredentials><other><add key='Username' value='me'/><add key='ClearTextPassword' value='$secret'/></other></packageSourceCredentials>
    </configuration>" >~/.nuget/NuGet/NuGet.Config
  elsewhere dotnet new classlib --name One --output .
  elsewhere dotnet pack --output "$registry"
  dotnet new console --name App --output .
  dotnet add package One --version 1.0.0
  rm "$registry"/*.nupkg
  printf 'bin\nobj\n' >.gitignore
}
work() { dotnet run --property:UseAppHost=false; }
change() { echo 'System.Console.WriteLine(new One.Class1());' >Program.cs; }
clean_up() { dotnet build-server shutdown; }
